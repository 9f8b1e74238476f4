"""What the runtime gets: plans with their guards, tables, the manifest, and the folder that holds them."""
