"""GloRe: a 3D ResNet with global reasoning units."""
