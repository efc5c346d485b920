"""What `eyelib cache` prints."""

from eyelib import cache
from eyelib.storage import cache_root


def cache_summary() -> str:
    """The entries and megabytes of each kind, and the limit."""
    lines, total = [], 0
    for kind, meaning in cache.KINDS.items():
        if sizes := [entry.size for entry in cache.entries(kind)]:
            lines.append(f"{sum(sizes) / 1e6:9,.1f} MB {len(sizes):7,}  {kind}: {meaning}")
            total += sum(sizes)
    used = f"{cache_root()} holds {total / 1e6:,.1f} MB, of a limit of {cache.limit() / 1e9:g} GB."
    return "\n".join([used, *lines])
