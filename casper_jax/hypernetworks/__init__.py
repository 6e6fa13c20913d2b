"""The paper's hypernetworks: their architecture, their inputs and their optimisation."""
