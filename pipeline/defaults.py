"""Defaults that the API and the command line share."""

EMULATION_LIMIT_SECONDS = 120.0
BENCH_SECONDS = 3.0
PROFILE_SECONDS = 2.0
CACHE_LIMIT_GIB = 10
