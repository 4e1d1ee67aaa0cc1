"""Pictures, made without pyplot."""
