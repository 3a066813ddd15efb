"""Adam, Muon and Shampoo on flattened parameters, and dynamic loss scaling."""
