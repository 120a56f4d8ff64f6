"""The constraint and teacher protocols, importance-sampled teachers, and the losses that train on a teacher."""
