"""The stages of one run: folder, resume, parent, data, plan, budget, train, monitor and publish."""
