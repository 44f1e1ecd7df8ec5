"""Running one rank's graphs. Only this package imports torch."""
