"""Every patch of torch, and what each patched call records."""
