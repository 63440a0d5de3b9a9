"""The store of full tensors."""
