"""Example models and data readers, on the public interface. `configs/` puts them together."""
