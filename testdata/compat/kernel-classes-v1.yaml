schema: stepcheck.kernel-classes/1
classes:
  - {class: attention, names: [^acme_, 'fused_(qk|pv)']}
