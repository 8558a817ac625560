"""A fit's fingerprint, by which a later attempt knows it again."""
