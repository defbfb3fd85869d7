"""Instructions, chats and preferences as packed examples."""
