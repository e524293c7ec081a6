"""The device-neutral compiler. Nothing in it is public: see `polyfuse` and `polyfuse.sdk`."""
