"""Directories on a file system or in an object store, behind one interface."""
