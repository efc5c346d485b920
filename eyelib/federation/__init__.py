"""Federated averaging on Flower. Only this package and `deployment` import `flwr`."""
