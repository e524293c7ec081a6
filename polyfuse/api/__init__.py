"""The functions that `polyfuse` exports. Import them from there."""
