"""Builds the compressed caches of the token policies, such as h2o and epicache."""
