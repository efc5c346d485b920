"""Heat maps of where a model looks, and measures of whether to believe them."""
