"""Code that only chapters use: experiments, plots and verdicts on predictions."""
