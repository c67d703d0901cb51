"""A site's end. It answers the coordinator's instructions from its own rows, as far as its own terms allow."""
