/* A boot sector that enters 64-bit mode, turns on the vector registers, and runs what follows it. */
    .code16
    cli
    xor %ax, %ax
    mov %ax, %ds
    mov %ax, %es
    mov $0x1000, %di              /* clear three page tables */
    mov $0x3000, %cx
    rep stosb
    movl $0x2003, 0x1000
    movl $0x3003, 0x2000
    mov $0x3000, %di              /* map 64 MiB onto itself, in 2 MiB pages */
    mov $0x83, %eax
    mov $32, %cx
1:  mov %eax, (%di)
    add $0x200000, %eax
    add $8, %di
    loop 1b
    mov $0x40620, %eax            /* CR4: PAE, OSFXSR, OSXMMEXCPT, OSXSAVE */
    mov %eax, %cr4
    mov $0x1000, %eax
    mov %eax, %cr3
    mov $0xc0000080, %ecx         /* EFER: long mode */
    rdmsr
    or $0x100, %eax
    wrmsr
    lgdt descriptors
    mov $0x80000033, %eax         /* CR0: paging and protection */
    mov %eax, %cr0
    ljmp $8, $long_mode

    .code64
long_mode:
    xor %ecx, %ecx                /* XCR0: every register that the CPU has */
    mov $0xd, %eax
    cpuid
    and $0xe7, %eax
    xor %ecx, %ecx
    xor %edx, %edx
    xsetbv

    mov $0x100000, %edi           /* read the 4 MiB after this sector, over ATA */
    mov $1, %ebx
2:  mov $0x1f2, %dx               /* one sector, number %ebx */
    mov $1, %al
    out %al, %dx
    lea 0xe0000000(%ebx), %eax
    .rept 4
    inc %dx
    out %al, %dx
    shr $8, %eax
    .endr
    inc %dx
    mov $0x20, %al
    out %al, %dx
3:  in %dx, %al
    test $8, %al
    jz 3b
    mov $0x1f0, %dx
    mov $256, %ecx
    rep insw
    inc %ebx
    cmp $8192, %ebx
    jbe 2b

    mov $0x3000000, %rsp
    mov $0x100000, %eax
    call *%rax

descriptors:
    .word 15                      /* the unused first entry describes the table itself */
    .long descriptors
    .word 0
    .quad 0x00209a0000000000
    .org 510
    .word 0xaa55
