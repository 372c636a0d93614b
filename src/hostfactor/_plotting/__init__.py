"""Declarative descriptions of charts (`chart`), and their rendering with Vega-Lite (`vega_lite`)."""
