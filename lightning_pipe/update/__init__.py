"""From summed gradients to new weights: what each rank keeps of a weight, and what its optimizer steps on."""
