"""How changes to the live state become durable, and who is waiting for them."""
