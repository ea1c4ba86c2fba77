"""`model.fit`: `prepare`, which runs it on the engine, and an optimizer wrapper."""
