"""What earlier releases offered under other names. Nothing in the package uses these."""
