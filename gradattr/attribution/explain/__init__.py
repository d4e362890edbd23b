"""A store with its model kept loaded: new targets scored at once, and one score split over tokens and layers."""
