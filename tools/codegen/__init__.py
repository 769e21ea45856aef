"""Everything that is derived from include/pulsatrix.h. `make header` runs it."""
