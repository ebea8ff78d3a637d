"""Small parts that every layer of both packages may use."""
