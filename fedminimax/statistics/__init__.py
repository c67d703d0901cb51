"""What is learnt from held-out rows, as sums that add up across sites and can take noise."""
