"""The decoder of `small_lm` on other text: a large dictionary, or the user's own."""
