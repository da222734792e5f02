"""The command `tune`: the search that the baseline had, for any submission."""
