a:
- name: 'no'
  description: It says no.
- '1984'
b:
- '1984'
