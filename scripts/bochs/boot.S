// A boot sector that turns on 64-bit mode and AVX-512, reads the disk to PROGRAM, and jumps there.
.code16
  cli
  xor %ax, %ax
  mov %ax, %ds
  mov %ax, %es
  mov $0x1000, %di  // Clears the page tables.
  mov $0x3000, %cx
  cld
  rep stosb
  in $0x92, %al  // Address line 20.
  or $2, %al
  out %al, $0x92
  // The first gigabyte is mapped to itself, in pages of 2 MB.
  movl $0x2003, 0x1000
  movl $0x3003, 0x2000
  mov $0x3000, %di
  mov $0x83, %eax
1:
  mov %eax, (%di)
  add $0x200000, %eax
  add $8, %di
  cmp $0x4000, %di
  jb 1b
  mov $0x1000, %eax
  mov %eax, %cr3
  mov $0x40620, %eax  // PAE, SSE and XSAVE.
  mov %eax, %cr4
  mov $0xc0000080, %ecx  // Long mode.
  rdmsr
  or $0x100, %eax
  wrmsr
  lgdt table_place
  mov $0x80000023, %eax  // Paging and protection.
  mov %eax, %cr0
  ljmp $8, $wide
.code64
wide:
  xor %ecx, %ecx
  xor %edx, %edx
  mov $0xe7, %eax  // The state of x87, SSE, AVX and AVX-512.
  xsetbv
  mov $PROGRAM, %edi
  xor %ebx, %ebx
sector:
  mov $0x1f2, %dx  // The disk's five registers take a count of 1, and the sector's number.
  lea 0xe0000000(%ebx), %eax
  shl $8, %rax
  inc %rax
  mov $5, %ecx
1:
  out %al, %dx
  shr $8, %rax
  inc %dx
  loop 1b
  mov $0x20, %al  // Read.
  out %al, %dx
1:
  in %dx, %al
  test $8, %al
  jz 1b
  mov $0x1f0, %dx
  mov $256, %ecx
  rep insw
  inc %ebx
  cmp $SECTORS, %ebx
  jb sector
  mov $PROGRAM, %esp
  mov $PROGRAM, %eax
  call *%rax
table:
  .quad 0, 0x00209a0000000000
table_place:
  .word 15
  .long table
.org 510
  .word 0xaa55
