"""Fits converted models to other libraries. Each module is imported only once its library is."""
