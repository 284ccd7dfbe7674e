"""Loading, sharding and exporting models."""
