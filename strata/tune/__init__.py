"""strata-tune: finds the fastest mat-vec for each of a model's dense matrices, on the GPU at hand."""
