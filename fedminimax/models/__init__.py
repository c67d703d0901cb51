"""Plain `nn.Module`s that know nothing of federation."""
