"""From a conversation to tokens, through a chat template."""
