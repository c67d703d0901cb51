"""A site's end. It answers the coordinator's orders from its own rows, as far as its own terms allow."""
