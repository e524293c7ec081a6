"""Finding the installed targets, and choosing one for a device."""
