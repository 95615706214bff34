"""From gradients to new weights: their reduction, clipping, the fp16 loss scale and the optimizer's step."""
