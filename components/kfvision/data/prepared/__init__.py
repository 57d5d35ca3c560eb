"""The dataset that prepare makes of the user's data: shards, their audit, and the manifest."""
