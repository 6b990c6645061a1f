"""Phantoms, planted warps, the SimpleITK oracle and the gate."""
