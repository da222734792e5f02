"""Sprint's rivals on `official_small`: how they are tuned, their points, and NorMuon."""
