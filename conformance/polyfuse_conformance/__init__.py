"""The conformance suite behind `polyfuse conform`. Its modules are not a public interface."""
