"""From a record in any of the usual layouts to a conversation."""
