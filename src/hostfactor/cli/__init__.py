"""The command line. `app`, `_options` and `_console` import neither NumPy nor pandas, so that --help is instant."""
