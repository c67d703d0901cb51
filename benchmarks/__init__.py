"""Measurements for docs/performance.md. This file keeps an installed package of the same name from hiding them."""
