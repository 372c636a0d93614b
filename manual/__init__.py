"""Extensions that build the manual in `docs` as a site. `zensical.toml` lists them, and they are not installed."""
