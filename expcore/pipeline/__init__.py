"""What the four stages do, and the attempts that outlive them."""
