"""The verbs: each plans its whole job and checks it before changing a model or a folder."""
