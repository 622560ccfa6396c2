"""The hooks and views that `fedtrain train` adds to the loop."""
